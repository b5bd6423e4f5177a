def problem(reply, status):
    """The detail of a reply that must be an RFC 9457 problem with this status."""
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
    assert reply.json()["status"] == status
    return reply.json()["detail"]

"""A receiver of webhooks, which checks each call with the `standardwebhooks` library."""

import base64

from standardwebhooks import Webhook

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Receiver:
    def __init__(self, site, *statuses):
        """It answers with each status in turn, and with the last one from then on."""
        self.statuses, self.calls = list(statuses or [204]), []
        self.notify = {"url": site.add("a-secret-path", self._answer), "secret": SECRET}

    @property
    def events(self):
        return [Webhook(SECRET).verify(body, headers) for headers, body in self.calls]

    def _answer(self, handler):
        self.calls.append((dict(handler.headers), handler.rfile.read(int(handler.headers["Content-Length"]))))
        handler.reply(self.statuses.pop(0) if self.statuses[1:] else self.statuses[0], Location=self.notify["url"])

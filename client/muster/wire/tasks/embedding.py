"""What the specs of the embedders' tasks share."""

from typing import Annotated

from pydantic import Field

from muster.wire import limits

Prefix = Annotated[str, Field(max_length=limits.TEMPLATE_CHARACTERS)]

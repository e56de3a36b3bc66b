"""What a look at the process found to hold its memory."""

from cofcallbacks.schema.kinds import Facts


class HolderFacts(Facts):
    key = "holders"

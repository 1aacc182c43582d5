"""The AWS provider. Requests are built apart from the calls, so a dry run shows the real ones."""

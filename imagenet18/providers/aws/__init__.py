"""EC2. Requests are built in `requests`, apart from the calls, so a dry run shows the real ones."""

"""Options become a frozen plan; a plan and the nodes' facts become commands. Pure."""

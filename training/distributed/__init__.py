"""Process groups, collectives and gradient reduction."""

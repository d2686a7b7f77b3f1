"""The REST API, the workers, the dashboard and the command line."""

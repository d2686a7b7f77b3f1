"""What a job tries next, and which result wins. It runs in the server and the workers, so it imports no torch."""

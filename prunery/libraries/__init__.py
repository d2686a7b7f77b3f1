"""The user's side of each library: whatever unpickles or runs their code happens here, and never in a worker."""

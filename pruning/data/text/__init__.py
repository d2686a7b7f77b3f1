"""Plain text files, and the tokenisation that tables of text share with them."""

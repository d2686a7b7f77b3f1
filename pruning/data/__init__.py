"""Reading the user's files into batches that a model accepts.

`formats` finds the reader in `arrays`, `images`, `tables` or `text`. `splits` decodes what it reads into the `store`,
`holdout` draws the missing splits, and `dataset` serves batches.
"""

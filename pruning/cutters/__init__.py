"""The kinds of sparsity, each as a set of widths to choose and a way to make and repair the cut."""

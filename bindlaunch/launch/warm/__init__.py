"""`--warm`: import the libraries once, in a parent, and fork the ranks from it. This side is the launcher's."""

"""`doctor`: what is wrong with a node, before a job finds out."""

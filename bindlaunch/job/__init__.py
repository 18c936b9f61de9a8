"""The records that the other packages share, their codec, and the journal."""

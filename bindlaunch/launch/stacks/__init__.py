"""Where the ranks stand. `taking` looks; `folding` and `suspect` are pure, and take the ranks of one node or many."""

"""One process at a time: bind it, spawn it, and reach its descendants."""

"""One adapter per simulator family. Each translates its conventions into Corral's at the edge."""

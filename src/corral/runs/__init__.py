"""What a run keeps on disk. docs/files.md describes the formats."""

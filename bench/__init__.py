"""Races jseq against its peers. README.md in this folder has the usage and the method."""

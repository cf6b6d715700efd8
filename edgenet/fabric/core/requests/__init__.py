"""The origin's side: inputs at the door, open requests, and trying again."""

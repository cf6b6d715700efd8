"""What becomes of a stream's results beyond themselves: events, counts, snapshots, crops and previews."""

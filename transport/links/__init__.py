"""Links carry the frames of one call at a time, in both directions."""

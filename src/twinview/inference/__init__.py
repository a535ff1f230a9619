"""Inference over a whole dataset, in one or several processes, with results in a file or in resumable parts."""

"""Generation and scoring, ids in and ids out."""

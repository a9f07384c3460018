"""`generate --dataset`: answers each row of a data set, into a file from which a run that was killed resumes."""

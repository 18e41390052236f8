"""`--algo imitate`: a student learns to act as a teacher does, or as demonstrations show."""

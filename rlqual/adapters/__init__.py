"""Other people's trainers, and the files that they leave."""

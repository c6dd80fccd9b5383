"""What a user asks for, as checked values. Nothing here starts anything or needs an extra."""

"""One run holds a whole curve of models: stop it earlier, or scale its change. Importing this needs no torch."""

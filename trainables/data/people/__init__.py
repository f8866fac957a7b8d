"""People in IDUnlearn-Bench's layout: the reader, and a generator of fictitious ones."""

"""Methods that treat the forget answers as dispreferred."""

"""Taking the arguments of calls as they are at that moment."""

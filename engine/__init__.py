"""The types of a schedule, the errors, and the native code that runs a schedule."""

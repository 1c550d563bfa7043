"""The traced code of a step, and the arrays that it takes."""

"""Functions of matrices that the user gives: roots and the polar factor."""

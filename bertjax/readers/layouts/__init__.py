"""Each of these modules splits one kind of file into rows, or finds the labels in one tool's export."""

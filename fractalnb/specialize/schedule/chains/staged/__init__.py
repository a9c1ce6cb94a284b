"""Making a chain of each loop over the chunks of a linear recurrence. Its operands lie whole in shared memory."""

"""How a task learns from a teacher."""

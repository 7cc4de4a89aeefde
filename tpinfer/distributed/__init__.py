"""The ranks of a job: joining them, their collectives, and ending the job when one fails. Knows no model."""

"""One module for each exercise: its inputs, torch's answer, and the likely mistakes with their hints.

Reading one spoils its exercise.
"""

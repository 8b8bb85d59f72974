"""One module for each chapter, with the code that plots its results and draws its mechanisms.

Each function takes the chapter's live tensors or measurements and returns a figure, which a notebook shows
when the call is the last line of a cell. What is measured stays in the notebook.
"""

job: line.py:Line

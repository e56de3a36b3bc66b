"""`cof watch`: a run or a sweep as it stands now, from statuses and the ends of files."""

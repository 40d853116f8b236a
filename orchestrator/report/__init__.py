"""The `report` stage: report.json and report.html, for a run or a study."""

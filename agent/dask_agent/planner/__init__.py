"""The process that makes each task's plan and files, while the fork server imports."""

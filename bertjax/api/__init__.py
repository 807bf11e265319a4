"""What `import bertjax` offers."""

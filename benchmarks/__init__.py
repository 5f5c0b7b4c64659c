"""Speed, memory and accuracy of khop compared with other libraries."""

task: pick
dataset_path: json
dataset_kwargs: {data_files: {test: words.jsonl}, cache_dir: /home/student/.cache}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: ends
doc_to_target: 0
metric_list: [{metric: acc}]

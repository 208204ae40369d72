"""The kinds of fault that are common in libraries like this one, and the tests that rule them out.

A bare name is a test in this folder. Most of those run on every function in `jobs.py`.
"""

import inspect
from pathlib import Path

import pytest

import big_trcm as bt
from tests.pitfalls.jobs import JOBS

TESTS = Path(__file__).parents[1]

KINDS = {
    "memory grows with the input": """the_input_is_not_kept_between_passes
        planning/plan_bounds:a_job_stays_within_its_plan
        planning/plan_bounds:the_ratings_fit_stays_within_its_plan""",
    "one side is taken to be short": """neither_side_gets_a_dense_square
        a_very_long_side_is_planned_within_the_budget_or_refused_with_an_estimate
        imputation/impute:a_job_over_the_budget_is_refused_before_any_read
        models/ratings/ratings_model:orientation_changes_nothing""",
    "a dense square of variables": """neither_side_gets_a_dense_square
        covariance/sparse:memory_stays_within_the_budget
        covariance/glasso:never_forms_the_dense_matrix""",
    "some chunks are refused": """chunks_on_both_axes_give_the_answer_of_numpy
        engine/layout:any_chunking_folds_like_numpy_and_unfolds_again""",
    "defaults are silently inaccurate": """defaults_find_a_slowly_decaying_spectrum
        a_rank_beyond_that_of_the_data_converges decomposition/svd:stopping_early_warns
        covariance/glasso:meets_the_optimality_conditions_and_reports_them
        imputation/impute:comes_close_to_the_true_model""",
    "bases lose orthogonality": "more_iterations_lose_neither_orthogonality_nor_accuracy",
    "signs are arbitrary": "signs_follow_the_data_and_not_the_arithmetic",
    "random draws follow the chunks": """chunks_on_both_axes_give_the_answer_of_numpy
        decomposition/svd:chunks_change_nothing
        conditioning/drawing:draws_depend_on_neither_the_blocks_nor_their_number
        imputation/impute:one_answer_for_any_budget_chunks_and_scheduler
        models/ratings/ratings_model:tiles_tasks_and_scheduler_change_nothing""",
    "graphs are huge": """a_graph_has_about_one_task_for_each_chunk
        a_long_pass_goes_out_in_graphs_of_one_size engine/pairs:many_pairs_make_few_tasks""",
    "BLAS oversubscribes the cores": """tasks_limit_blas_to_one_thread
        blas_gets_its_threads_back_whichever_task_ends_last""",
    "one gap breaks a job": "one_gap_spoils_nothing_else_or_is_refused_with_advice",
    "values under a mask leak": """a_gap_is_a_gap_whatever_lies_under_it
        a_masked_tensor_is_rebuilt_whatever_lies_under_the_mask""",
    "an empty line is dropped": """an_empty_column_keeps_its_place
        imputation/impute:empty_lines_stay_nan_and_are_reported""",
    "a NaN spreads": """one_gap_spoils_nothing_else_or_is_refused_with_advice
        inference/row_tests:step_up_is_that_of_statsmodels_and_a_nan_stays_alone""",
    "a line without variance spoils others": """rows_without_variance_spoil_no_others
        a_constant_column_does_not_stall_a_job
        inference/row_tests:rows_that_cannot_be_tested_are_flagged_and_leave_the_others_alone""",
    "float32 cancels": """float32_loses_nothing_to_an_offset
        models/ratings/ratings_model:units_and_offset_change_nothing""",
    "integers overflow": "sums_of_small_integers_do_not_overflow",
    "indices overflow": """a_cell_whose_flat_index_passes_32_bits
        data/ratings/reading:positions_past_32_bits
        data/inputs:a_huge_sparse_array_is_never_dense""",
    "a covariance turns indefinite": """one_strong_factor_and_few_samples_give_a_definite_covariance
        covariance/glasso:one_strong_factor_with_few_samples_stays_definite""",
    "units matter": """units_change_nothing covariance/glasso:units_do_not_matter
        models/ratings/ratings_model:units_and_offset_change_nothing""",
    "zeros become gaps": """zeros_in_a_store_are_data an_output_has_every_cell_and_its_zeros
        data/opening:zeros_are_data_in_format_2_with_named_dimensions""",
    "writers race": """an_output_has_every_cell_and_its_zeros
        engine/writing:blocks_smaller_than_a_shard_lose_nothing""",
    "old results do not open": """saved:a_sample_gives_the_answers_that_it_gave_before_it_was_saved
        saved:an_imputation_from_the_first_release""",
    "NIfTI scaling is ignored": """data/nifti/reading:every_encoding_reads_as_in_nibabel
        data/nifti/writing:tiny_p_values_survive_an_integer_source_and_outside_is_nan""",
    "a file is decoded many times": """data/nifti/reading:a_gzipped_file_is_decompressed_once
        decomposition/svd:each_stored_chunk_is_decoded_once
        engine/layout:chunks_across_the_rows_are_read_once""",
    "labels are ignored": """a_sample_sheet_is_joined_by_label
        conditioning/ace:labelled_arguments_are_matched_by_label
        models/new_lines:columns_are_matched_by_label_and_an_empty_row_stays_so""",
    "ids or ratings are misread": """
        models/ratings/ratings_model:unknown_ids_fall_back_to_the_means_and_are_flagged
        models/ratings/ratings_model:bad_requests_are_explained
        data/ratings/reading:duplicates_are_never_summed_and_zero_is_a_rating""",
    "new data needs a refit": """models/new_lines:about_as_accurate_as_a_refit
        models/ratings/ratings_model:a_new_row_is_treated_like_a_known_one_with_its_ratings
        decomposition/svd:pca_matches_scikit_learn
        models/array_normal/array_normal:a_saved_model_serves_new_replicates""",
    "images are joined before masking": "data/nifti/reading:memory_is_a_few_volumes_and_the_output",
    # `ci/run.py` runs these, with all the others, on the oldest and the newest dependencies.
    "dependencies move on": "imputation/impute:tiny_arrays scripts:quickstart_fills_the_winds",
    "a signalling NaN is no gap": """a_gap_is_a_gap_whatever_lies_under_it
        signalling_nans_are_gaps_in_searches_and_in_new_data""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_its_tests_exist(kind):
    for entry in KINDS[kind].split():
        module, _, name = entry.rpartition(":")
        path = TESTS / (module or "pitfalls/*")
        sources = "".join(
            file.read_text("utf8") for file in path.parent.glob(f"test_{path.name}.py")
        )
        assert sources.count(f"def test_{name}("), f"There is no {entry}."


def test_every_function_of_an_array_is_a_job():
    functions = filter(inspect.isfunction, (getattr(bt, name) for name in bt.__all__))
    of_arrays = {f.__name__ for f in functions if "variable" in inspect.signature(f).parameters}
    assert of_arrays - {"open_array", "plan"} == {job.function for job in JOBS}

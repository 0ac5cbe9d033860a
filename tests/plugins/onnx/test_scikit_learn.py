"""Models that skl2onnx converts, against scikit-learn itself."""

import numpy as np
import pytest

pytest.importorskip("skl2onnx")

from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import (
    calibration,
    cluster,
    datasets,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline, make_union

import kernport as kp
from kernport_onnx import InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore")

FEATURES, SPECIES = datasets.load_iris(return_X_y=True)
# The noise breaks ties between neighbours, and keeps values off the thresholds.
X, UNSEEN = (FEATURES + np.random.default_rng(0).normal(0, 0.2, (2, 150, 4))).astype(np.float32)
LABELS = {
    "three": SPECIES * 5 - 1,
    "two": (SPECIES == 1).astype(int),
    "words": np.array(["setosa", "versicolor", "virginica"])[SPECIES],
}


def slow(*models):
    return [pytest.param(model, marks=pytest.mark.slow) for model in models]


def name_of(model):
    return " ".join(repr(model).split())[:60]


def fitted(model, *data):
    model = clone(model)
    model.set_params(**{key: 0 for key in model.get_params() if key.endswith("random_state")})
    return model.fit(*data)


def run(model, x):
    """One session's outputs for all the rows, after those for one."""
    session = InferenceSession(
        to_onnx(model, x[:1], target_opset={"": 21, "ai.onnx.ml": 3}).SerializeToString()
    )
    with kp.using("fallback"):
        session.run(None, {"X": x[:1]})
        return session.run(None, {"X": x})


def assert_close(found, wanted):
    wanted = wanted.toarray() if hasattr(wanted, "toarray") else wanted
    np.testing.assert_allclose(np.reshape(found, wanted.shape), wanted, rtol=1e-4, atol=1e-4)


CLASSIFIERS = [
    svm.SVC(probability=True),
    ensemble.RandomForestClassifier(15),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    *slow(
        svm.SVC(),
        svm.SVC(kernel="poly", probability=True),
        svm.NuSVC(nu=0.3, kernel="linear", probability=True),
        svm.LinearSVC(),
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(),
        ensemble.ExtraTreesClassifier(15),
        ensemble.HistGradientBoostingClassifier(max_iter=10),
        ensemble.AdaBoostClassifier(n_estimators=5),
        ensemble.BaggingClassifier(n_estimators=5),
        ensemble.VotingClassifier(
            [("a", naive_bayes.GaussianNB()), ("b", tree.DecisionTreeClassifier())],
            voting="soft",
            flatten_transform=False,
        ),
        linear_model.RidgeClassifier(),
        make_pipeline(
            preprocessing.StandardScaler(), linear_model.SGDClassifier("log_loss", alpha=0.1)
        ),
        make_pipeline(preprocessing.Binarizer(threshold=3), naive_bayes.MultinomialNB()),
        neighbors.KNeighborsClassifier(),
        neural_network.MLPClassifier(8),
        calibration.CalibratedClassifierCV(naive_bayes.GaussianNB(), cv=2),
        multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    ),
]


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("model", CLASSIFIERS, ids=name_of)
def test_a_classifier(model, labels):
    model = fitted(model, X, LABELS[labels])
    found, scores = run(model, UNSEEN)
    assert found.tolist() == model.predict(UNSEEN).tolist()
    if hasattr(model, "predict_proba"):
        assert type(scores) is list
        assert all([*row] == [*model.classes_] for row in scores)
        assert_close([[*row.values()] for row in scores], model.predict_proba(UNSEEN))


def test_no_rows_give_no_maps():
    labels, maps = run(fitted(tree.DecisionTreeClassifier(), X, SPECIES), X[:0])
    assert (labels.shape, maps) == ((0,), [])


REGRESSORS = [
    svm.SVR(),
    ensemble.RandomForestRegressor(5),
    *slow(
        linear_model.LinearRegression(),
        linear_model.BayesianRidge(),
        linear_model.PoissonRegressor(),
        svm.NuSVR(kernel="sigmoid", gamma=0.01),
        svm.LinearSVR(),
        svm.OneClassSVM(),
        ensemble.GradientBoostingRegressor(),
        ensemble.HistGradientBoostingRegressor(max_iter=10),
        ensemble.AdaBoostRegressor(n_estimators=5),
        ensemble.IsolationForest(n_estimators=3),
        neighbors.KNeighborsRegressor(),
        neural_network.MLPRegressor(hidden_layer_sizes=8),
        cluster.KMeans(3),
        mixture.GaussianMixture(2),
    ),
]


@pytest.mark.parametrize("model", REGRESSORS, ids=name_of)
def test_a_regressor(model):
    model = fitted(model, X, X[:, 0] + SPECIES)
    assert_close(run(model, UNSEEN)[0], model.predict(UNSEEN))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        linear_model.Ridge(),
        ensemble.ExtraTreesRegressor(5),
        multioutput.MultiOutputRegressor(svm.SVR()),
    ],
    ids=name_of,
)
def test_a_regressor_of_several_targets(model):
    model = fitted(model, X, X[:, :2] * SPECIES[:, None])
    assert_close(run(model, UNSEEN)[0], model.predict(UNSEEN))


TRANSFORMERS = [
    preprocessing.MinMaxScaler(),
    preprocessing.RobustScaler(),
    preprocessing.Normalizer("l1"),
    preprocessing.Normalizer("max"),
    preprocessing.Binarizer(threshold=3),
    preprocessing.PolynomialFeatures(),
    preprocessing.KBinsDiscretizer(encode="onehot-dense"),
    preprocessing.PowerTransformer(),
    make_union(decomposition.PCA(2, whiten=True), feature_selection.SelectKBest(k=2)),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", TRANSFORMERS, ids=name_of)
def test_a_transformer(model):
    model = fitted(model, X, SPECIES)
    assert_close(run(model, UNSEEN)[0], model.transform(UNSEEN))


def test_a_pipeline_with_categories_and_missing_values():
    x = np.column_stack([X, SPECIES * 3, np.arange(150) % 4]).astype(np.float32)
    x[::7, 1] = np.nan
    columns = make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [0, 1, 2]),
        (preprocessing.OneHotEncoder(), [4]),
        (preprocessing.OrdinalEncoder(), [5]),
    )
    model = fitted(make_pipeline(columns, linear_model.Ridge()), x, X[:, 3])
    assert_close(run(model, x)[0], model.predict(x))


@pytest.mark.slow
def test_a_tokenizer_outside_the_standard_is_refused():
    texts = np.array(["the cat sat", "the dog sat down", "a cat and a dog", "nothing known"])
    model = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2)).fit(texts[:3])
    with pytest.raises(kp.Unsupported, match=r"com\.microsoft\.Tokenizer"):
        run(model, texts)


def test_a_dict_of_features():
    rows = [{"a": 1.0, "c": 2.5}, {"b": -1.0}, {}, {"c": 4.0, "unknown": 1.0}]
    model = feature_extraction.DictVectorizer().fit(rows[:2])
    kind = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    )
    session = InferenceSession(to_onnx(model, initial_types=[("X", kind)]).SerializeToString())
    for row in rows:
        assert_close(session.run(None, {"X": row})[0], model.transform([row]))

"""Fill the template."""

from stages.common.pages import page_template
from stages.report import attention, confidence, false_alarms, figures, findings, galleries, table
from stages.report.results import Results


def render(results: Results) -> str:
    config, scores, catalog = results.config, results.scores, results.catalog
    watched = "pvit" if "pvit" in catalog.trained else next(iter(catalog.trained), None)
    return page_template("report", "report.html.jinja").render(
        config=config,
        scores=scores,
        selection=catalog.selection,
        specs={name: catalog.manifest(name).spec for name in catalog.networks},
        known=catalog.split("test").rows,
        unknown={name: catalog.split(f"ood-{name}").rows for name in scores.ood_sets},
        auto=results.auto,
        findings=list(findings.findings(results)),
        left_out=findings.left_out(scores),
        table=table.tabulate(scores, as_caught=True),
        copies={"Markdown": table.markdown(scores), "LaTeX": table.latex(scores)},
        leaders=figures.leaders(results),
        distributions=figures.distributions(results),
        roc_curves=figures.roc_curves(results),
        guidances=figures.guidances(results),
        training=figures.training(results),
        alarms=false_alarms.section(results) if config.has_train else None,
        trained=catalog.trained,
        confidence=confidence.section(results) if config.has_train else None,
        watched=watched,
        maps=attention.attention_maps(results, watched) if watched else [],
        gradient=attention.GRADIENT,
        taken_for_known=galleries.taken_for_known(results),
        taken_for_unknown=galleries.taken_for_unknown(results),
    )

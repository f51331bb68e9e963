"""Make a detector from plain rows, with no workspace.

`cut` groups and splits the images. The networks' outputs for them form `Rows`, and then:

    fitter = Fitter(rows)
    contents = assemble(fitter, choose(fitter), false_alarm_rate)
"""

// The front end of html_panel.py.

// A smaller drag, in SVG user units, is a click with pointer jitter.
const MIN_LASSO_SIZE = 6;

const getKey = (element) => Number(element.dataset.key);

/** Track a drag over `svg`, then call `onComplete` with the keys of the enclosed points. */
function trackLasso(svg, startEvent, onComplete) {
  const polygon = document.createElementNS(svg.namespaceURI, "polygon");
  polygon.classList.add("lasso");
  svg.append(polygon);
  const controller = new AbortController();
  const addVertex = ({ clientX, clientY }) => {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    polygon.points.appendItem(Object.assign(svg.createSVGPoint(), { x, y }));
  };
  const isEnclosed = (point) => {
    const { e: x, f: y } = point.transform.baseVal[0].matrix;
    return polygon.isPointInFill(new DOMPoint(x, y));
  };
  const endDrag = ({ type }) => {
    controller.abort();
    const { width, height } = polygon.getBBox();
    if (type === "pointerup" && Math.min(width, height) > MIN_LASSO_SIZE) {
      onComplete([...svg.querySelectorAll("[data-key]")].filter(isEnclosed).map(getKey));
    }
    polygon.remove();
  };
  addVertex(startEvent);
  const options = { signal: controller.signal };
  window.addEventListener("pointermove", addVertex, options);
  window.addEventListener("pointerup", endDrag, options);
  window.addEventListener("pointercancel", endDrag, options);
}

/** Return whether `event` is one of `shortcutKeys`, pressed in the shortcut scope of `panel`. */
function isShortcut(event, shortcutKeys, panel) {
  const { target, key } = event;
  return (
    shortcutKeys.includes(key) &&
    !(event.ctrlKey || event.metaKey || event.altKey) &&
    target.closest(".sercore-shortcuts")?.contains(panel) &&
    !target.matches("input, select, audio")
  );
}

function render({ model, el }) {
  el.classList.add("sercore");
  el.tabIndex = model.get("shortcut_keys").length ? 0 : -1;
  const updateClasses = () => {
    const unselectedKeys = new Set(model.get("unselected_keys"));
    for (const element of el.querySelectorAll("[data-key]")) {
      element.classList.toggle("unselected", unselectedKeys.has(getKey(element)));
      element.classList.toggle("current", getKey(element) === model.get("current_key"));
    }
  };
  const updateContent = () => {
    const focusedKey = el.querySelector(":focus")?.dataset.key;
    el.innerHTML = model.get("content");
    if (focusedKey) (el.querySelector(`[data-key="${focusedKey}"]`) ?? el).focus();
    updateClasses();
  };
  model.on("change:content", updateContent);
  model.on("change:unselected_keys", updateClasses);
  model.on("change:current_key", updateClasses);
  updateContent();

  el.addEventListener("click", ({ target }) => {
    const element = target.closest("[data-key]");
    if (element) model.send({ event: "click", value: getKey(element) });
  });
  el.addEventListener("pointerdown", (event) => {
    const svg = event.target.closest("svg.map");
    if (svg && event.button === 0) {
      trackLasso(svg, event, (keys) => model.send({ event: "lasso", value: keys }));
    }
  });

  const handleKeydown = (event) => {
    if (!isShortcut(event, model.get("shortcut_keys"), el)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    if (!event.repeat) model.send({ event: "keydown", value: event.key });
  };
  // Capturing on `window` precedes JupyterLab, where a digit converts the cell to a heading.
  window.addEventListener("keydown", handleKeydown, true);
  return () => window.removeEventListener("keydown", handleKeydown, true);
}

export default { render };

/** Make room for a node, by moving down what is in its way and stretching the groups around it. */

const GAP = 20;

/**
 * Where a node or a group was, and where it goes.
 *
 * @typedef {object} Box
 * @property {LGraphNode | LGraphGroup} item
 * @property {number} left
 * @property {number} right
 * @property {number} top
 * @property {number} bottom
 * @property {Box[]} groups The groups that hold it, and must go on holding it.
 * @property {number} shift How far down it moves.
 * @property {number} stretch How much taller it gets.
 */

/** Return the bounds of a node with its title bar, or of a group. */
export function boundsOf(item) {
  const [[left, y], [width, height]] = [item.pos, item.size];
  if (!(item instanceof LiteGraph.LGraphNode))
    return { left, right: left + width, top: y, bottom: y + height };
  const top = y - LiteGraph.NODE_TITLE_HEIGHT;
  // Nodes 2.0 may draw a node taller than its size.
  return { left, right: left + width, top, bottom: y + item.renderingSize[1] };
}

/**
 * Put `node` at the top left of `anchor`, or as little below it as is free, and in the same groups.
 *
 * Groups matter, since a branch is bypassed and enabled by its group.
 *
 * @param {LGraphNode} node
 * @param {{left: number, right: number, top: number, bottom: number}} anchor Its loader's bounds.
 * @param {number} room The height to keep free under it.
 */
export function place(node, anchor, room) {
  const { graph } = node;
  node.pos = [anchor.left, anchor.top + LiteGraph.NODE_TITLE_HEIGHT];
  const boxOf = (item) => ({ item, ...boundsOf(item), shift: 0, stretch: 0 });
  const [nodes, groups] = [graph.nodes.map(boxOf), graph.groups.map(boxOf)];
  const placed = nodes.find(({ item }) => item === node);
  placed.bottom += room;
  for (const box of nodes) box.groups = groups.filter((x) => holdsCentre(x, box === placed ? anchor : box));
  for (const box of groups) box.groups = groups.filter((x) => x !== box && holdsAll(x, box));

  // One sweep from the top. A node is met at its centre, and a group at each of its two edges.
  const done = [];
  const gap = (upper, lower) =>
    upper === placed || lower === placed ? GAP : Math.min(GAP, lower.top - upper.bottom);
  const open = (box) => {
    const above = done.filter((x) => x.left < box.right && box.left < x.right);
    const needed = above.map((x) => newBottom(x) + gap(x, box) - box.top);
    box.shift = Math.max(0, ...needed, ...box.groups.map(({ shift }) => shift));
  };
  const close = (box) => {
    done.push(box);
    for (const group of box.groups) {
      const margin = box === placed ? GAP / 2 : Math.min(GAP / 2, group.bottom - box.bottom);
      group.stretch += Math.max(0, newBottom(box) + margin - newBottom(group));
    }
  };
  const steps = [
    ...nodes.map((box) => [box === placed ? middle(anchor) + 0.5 : middle(box), box, [open, close]]),
    ...groups.flatMap((box) => [
      [box.top, box, [open]],
      [box.bottom, box, [close]],
    ]),
  ];
  for (const [, box, actions] of steps.sort(([a], [b]) => a - b)) actions.forEach((action) => action(box));

  for (const { item, shift, stretch } of [...nodes, ...groups]) {
    if (shift) item.pos = [item.pos[0], item.pos[1] + shift];
    if (stretch) item.size = [item.size[0], item.size[1] + stretch];
  }
}

function newBottom({ bottom, shift, stretch }) {
  return bottom + shift + stretch;
}

function middle({ top, bottom }) {
  return (top + bottom) / 2;
}

function holdsCentre(group, box) {
  const [x, y] = [(box.left + box.right) / 2, middle(box)];
  return holdsAll(group, { left: x, right: x, top: y, bottom: y });
}

function holdsAll(group, { left, right, top, bottom }) {
  return group.left <= left && right <= group.right && group.top <= top && bottom <= group.bottom;
}
